"""Files that jaxtrain writes and reads back: run folders, checkpoints, mirrors and the outputs of commands."""
