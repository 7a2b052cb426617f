"""An optimiser of your own, inside the engine's clipping, parameter groups, schedule and plateau.

jaxtrain --config=new_task.py --config.optimizer.name=own_optimiser.py:signum --config.optimizer.lr=0.01
"""

import optax


def signum(learning_rate: optax.Schedule, momentum: float = 0.8) -> optax.GradientTransformation:
    """Steps along the sign of the momentum. The engine adds decoupled weight decay, since this takes none."""
    return optax.chain(optax.ema(momentum), optax.scale_by_sign(), optax.scale_by_learning_rate(learning_rate))
