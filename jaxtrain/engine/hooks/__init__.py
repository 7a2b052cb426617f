"""The hooks of every run. At one step, after the user's own: evaluate and draw, measure, write reports, save."""
