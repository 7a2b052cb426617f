from jaxtrain.cli import run

if __name__ == "__main__":  # The loader's worker processes import this file.
    run()
