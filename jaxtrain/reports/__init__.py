"""What people look at: the HTML report, plots and drawings on images."""
