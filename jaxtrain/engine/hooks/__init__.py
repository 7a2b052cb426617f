"""The hooks of every run. At one step their order is: evaluate and draw, measure, write reports, save."""
