from jaxtrain.cli import run

run()
