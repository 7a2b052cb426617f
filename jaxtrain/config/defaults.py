"""The settings that every recipe has. `--mode=config` prints the comment of each key beside its value."""

from ml_collections import ConfigDict

# Each duration in steps, with the key that gives the same duration in epochs.
IN_EPOCHS = {
    "steps": "epochs",
    "eval_every": "eval_epochs",
    "checkpoint.every": "checkpoint.epochs",
    "plateau.every": "plateau.epochs",
}
# Pairs of keys that set the same thing. The second wins unless it is 0, and overriding the first resets it to 0.
ALTERNATIVES = IN_EPOCHS | {"ema.ratio": "ema.decay"}


def base_config() -> ConfigDict:
    """Returns the settings that the engine reads, at their defaults.

    A config file starts from these, sets `task`, and adds the keys of its own model, data and loss.

    Returns:
      A new, unlocked config.

    Example:
      >>> import jaxtrain
      >>> config = jaxtrain.base_config()
      >>> config.update(task="my_task.py:make_task", steps=500)
      >>> config.model = dict(width=64)
      >>> config.lock().optimizer.name
      'adamw'
    """
    return ConfigDict(
        dict(
            task="",  # The function that builds the Task from this config, as `module:function` or `file.py:function`.
            extend=[],  # Functions `(task, config) -> task`, as `file.py:function`, that modify the task in turn.
            # The `--config` of the earlier training stage whose weights this one expects. Training warns if it gets no
            # `--weights`.
            follows="",
            published_at="",  # Where the original's authors publish weights for this preset. Messages point there.
            leave_out=[],  # Tensors (globs such as `fc.*`) to initialise anew instead of loading them from `--weights`.
            seed=0,  # The random seed for initialisation, data order, augmentation and dropout.
            steps=1000,  # The number of training steps, including any that are skipped as non-finite.
            epochs=0.0,  # The length of the run in epochs. Unless 0, it overrides `steps`.
            steps_per_epoch=0.0,  # The number of steps that count as an epoch. 0 means one pass over the training data.
            stop_at=0,  # Pause at this step, with all schedules still spanning `steps`. 0 trains to the end.
            batch_size=8,  # The global batch size: examples per step, over all devices and micro-batches.
            accumulate=1,  # Gradient accumulation: the number of micro-batches that each batch is split into.
            # The compute precision: fp32, tf32 (with TensorFloat-32 products), or mixed precision with bf16 or fp16.
            # auto picks bf16 on TPUs and on GPUs since Ampere, fp16 on Volta and Turing, and fp32 elsewhere.
            precision="auto",
            parallel="shard_map",  # The JAX transformation used for data parallelism: shard_map or pmap.
            log_every=20,  # Log the training metrics every this many steps.
            log_to=[],  # Experiment trackers that also get the config, the metrics and the pictures: wandb, mlflow.
            eval_every=0,  # Evaluate every this many steps and at the end. 0 means only at the end, and -1 never.
            eval_epochs=0.0,  # The evaluation interval in epochs. Unless 0, it overrides `eval_every`.
            # Changes of the evaluation interval, as STEP,INTERVAL pairs: 5000,100 evaluates every 100 steps after step
            # 5000. A pair whose interval is 0 is ignored.
            eval_changes=[0, 0],
            picture_every=0,  # Draw pictures every this many steps and at the end. 0 means only at the end, -1 never.
            # Keep only this many of the latest pictures of each kind, and write none to TensorBoard. 0 keeps them all.
            picture_keep=0,
            history=False,  # Whether to plot the training curves whenever pictures are drawn.
            # Write statistics of the batch, the gradients and BatchNorm to debug/ every this many steps. 0 means never.
            debug_every=0,
            optimizer=_optimizer(),  # The optimiser, and what is done to the gradient before it.
            schedule=_schedule(),  # The learning-rate schedule. It counts applied updates, not skipped steps.
            plateau=_plateau(),  # Reducing the learning rate when a metric stalls, as PyTorch's ReduceLROnPlateau does.
            early_stop=_early_stop(),  # Early stopping.
            ema=_ema(),  # The exponential moving average (EMA) of the weights, which evaluation and export use.
            weighting=_weighting(),  # Adaptive weights for the terms of the loss.
            loss_scale=_loss_scale(),  # Dynamic loss scaling, which only fp16 uses.
            checkpoint=_checkpoint(),  # When checkpoints are saved, and which are kept.
            export=_export(),  # What `--mode=export` writes.
            divergence=_divergence(),  # Recovery from losses or gradients that stay non-finite.
            profile=_profile(),  # The JAX profiler.
            data=_data(),  # The data set and its loader.
        )
    )


def _optimizer() -> dict:
    return dict(
        # The optimiser: adamw, adam, sgd, radam, adabelief, rectified_adabelief, adamax, adadelta, adagrad, rmsprop,
        # asgd, any other of optax's, such as lion or contrib.muon, or a `file.py:function` like those.
        name="adamw",
        lr=1e-3,  # The peak learning rate.
        # The weight decay. It is an L2 term of the gradient in adam, sgd, adamax, adadelta, adagrad, rmsprop and asgd,
        # and otherwise decoupled.
        weight_decay=0.0,
        decay_vectors=False,  # Whether weight decay also applies to biases, norm scales and other vectors.
        clip=0.0,  # Clip the gradient to this global norm. 0 disables gradient clipping.
        clip_only=[],  # Parameters (globs) to which gradient clipping is restricted. Empty means all of them.
        remap="",  # A `file.py:function` that maps the clipped gradient's norm to the norm that it is rescaled to.
        betas=[0.9, 0.999],  # The decay rates of the first and second moments in Adam and its variants.
        epsilon=1e-8,  # The constant added to the denominator in Adam, its variants and RMSprop.
        momentum=0.9,  # The momentum of SGD.
        dampening=0.0,  # The dampening of SGD's momentum, as in PyTorch. It needs `optimizer.nesterov=false`.
        nesterov=True,  # Whether SGD uses Nesterov momentum.
        frozen=[],  # Parameters (globs such as `encoder.*`) that are not trained. parameters.txt lists a run's names.
        # Parameter groups, each as NAME=dict(match=[globs], lr_scale=..., weight_decay=...). Where groups overlap, the
        # last in alphabetical order wins.
        groups=dict(),
        summed=False,  # Whether gradient accumulation sums the micro-batches' gradients instead of averaging them.
        loss_multiplier=1.0,  # A factor applied to the gradient. The logged loss does not include it.
        penalty=0.0,  # The weight of a gradient-norm penalty in the loss. 0 disables it.
        sam=0.0,  # The radius of sharpness-aware minimisation (SAM), typically 0.05. 0 disables SAM.
        sam_running_statistics=False,  # Whether BatchNorm uses its running statistics in SAM's second pass.
        lookahead=0,  # Lookahead's synchronisation period in updates, typically 5. 0 disables Lookahead.
        lookahead_alpha=0.5,  # The fraction of the way that Lookahead moves its slow weights towards the fast ones.
        lookahead_late=False,  # Whether Lookahead's slow weights start after the first update, as in torch_optimizer.
    )


def _schedule() -> dict:
    return dict(
        # The learning-rate schedule: constant, linear, cosine, half_cosine, whole_cosine, multicosine, poly, step,
        # multistep or onecycle.
        name="cosine",
        warmup_ratio=0.05,  # The length of the learning-rate warm-up, as a fraction of the run.
        # The learning rate at the start of the warm-up, as a fraction of the peak. A negative value starts it at
        # `schedule.min_lr`.
        warmup_start=-1.0,
        warmup_power=1.0,  # The exponent of the warm-up curve: 1 is linear and 2 is quadratic.
        # The final fraction of the run that a linear, cosine or poly schedule spends at `schedule.min_lr`.
        rest_ratio=0.0,
        min_lr=0.0,  # The learning rate that the schedule decays towards.
        final_ratio=0.0,  # The fraction of each parameter group's peak above `min_lr` that is left after the decay.
        restarts=1,  # The number of cycles of warm-up and decay in the run. 1 means no warm restarts.
        # Whether the learning rate decays once per epoch. `schedule.every` and `schedule.milestones` then count epochs.
        per_epoch=False,
        power=0.9,  # The exponent of the poly schedule.
        gamma=0.1,  # The factor by which the step and multistep schedules reduce the learning rate.
        every=30,  # The number of updates between two reductions in the step schedule.
        milestones=[100, 150],  # The updates at which multistep reduces the learning rate, or multicosine restarts.
        onecycle=dict(  # The onecycle schedule, which follows PyTorch's OneCycleLR.
            peak=0.3,  # The fraction of the run after which onecycle reaches its peak learning rate.
            shape="cosine",  # The shape of onecycle's rise and fall: cosine or linear.
            start_divisor=25.0,  # The peak learning rate of onecycle divided by its initial one.
            end_divisor=1e4,  # The initial learning rate of onecycle divided by its final one.
            # The lowest and highest momentum (or Adam's beta1), which onecycle moves against the learning rate. Empty
            # keeps the momentum constant.
            momentum=[0.85, 0.95],
        ),
    )


def _plateau() -> dict:
    return dict(
        # Reduce the learning rate when this metric stalls. Name it as in metrics.jsonl, such as train/loss or
        # eval/accuracy. Empty disables the reduction.
        metric="",
        # Whether `plateau.metric` should fall (min) or rise (max). auto knows losses and the recipe's main metric.
        mode="auto",
        factor=0.1,  # The factor by which the learning rate is reduced on a plateau.
        patience=10,  # Measurements without improvement that are tolerated before the learning rate is reduced.
        threshold=1e-4,  # The margin by which `plateau.metric` must beat its best value to count as an improvement.
        relative=True,  # Whether `plateau.threshold` is a fraction of the best value instead of an absolute amount.
        cooldown=0,  # Measurements after a reduction that do not count towards `plateau.patience`.
        min_lr=0.0,  # The lowest value to which plateaus may reduce the peak learning rate.
        every=100,  # The number of steps over which a train/ metric is averaged to give one measurement.
        epochs=0.0,  # The length of one measurement in epochs. Unless 0, it overrides `plateau.every`.
    )


def _early_stop() -> dict:
    return dict(
        patience=0,  # Stop after this many evaluations in a row without improvement. 0 disables early stopping.
        grace=0,  # The number of initial evaluations that do not count towards `early_stop.patience`.
        metric="",  # The evaluation metric that early stopping watches. Empty means the recipe's main metric.
        # Whether `early_stop.metric` should fall (min) or rise (max). auto knows losses and the recipe's main metric.
        mode="auto",
        min_delta=0.0,  # The margin by which the metric must beat its best value to count as an improvement.
        # Whether gains below `early_stop.min_delta` add up to an improvement. If false, each becomes the value to beat.
        cumulative=True,
        in_steps=False,  # Whether `early_stop.patience` counts steps instead of evaluations.
    )


def _ema() -> dict:
    return dict(
        # The EMA's horizon as a fraction of the run, giving a final decay of 1 - 1 / (ratio * steps). No EMA is kept if
        # this and `ema.decay` are both 0.
        ratio=0.0,
        decay=0.0,  # The EMA's final decay, such as 0.999. Unless 0, it overrides `ema.ratio`.
        # How the EMA's decay approaches its final value: warmup (AOT), ramp (YOLO), teacher (mean teacher) or periodic
        # (Lightweight GAN).
        rule="warmup",
        ramp=2000,  # The time constant of `ema.rule=ramp`, in updates.
        periodic=dict(  # The settings of `ema.rule=periodic`.
            start=20_000,  # The update after which the periodic EMA starts to average.
            every=10,  # The periodic EMA averages in the weights once every this many updates.
            copy_every=1000,  # Early in a run, the periodic EMA is reset to the weights every this many updates.
            copy_until=25_000,  # The update after which the periodic EMA is no longer reset to the weights.
        ),
        match=["*"],  # Variables (globs such as `params.encoder.*`) that the EMA averages. It copies the others.
    )


def _weighting() -> dict:
    return dict(
        # The rule that weights the loss terms: uniform, dwa, uncertainty, gradnorm or threshold. none keeps the
        # recipe's fixed weights.
        name="none",
        # Loss terms to weight, named as in metrics.jsonl without train/. Terms joined by +, such as loss_obj+loss_cls,
        # share a weight. Any other term that the recipe declares gets its own.
        groups=[],
        optimizer="adam",  # The optimiser that learns the loss weights under uncertainty and gradnorm: adam or sgd.
        lr=1.25e-4,  # The learning rate of the loss weights under uncertainty and gradnorm.
        temperature=2.0,  # The softmax temperature of dynamic weight averaging (dwa).
        positive=True,  # Whether uncertainty weighting regularises with log(1 + sigma^2) instead of log(sigma).
        shared="",  # The parameter at which GradNorm compares the terms' gradients. Empty means the recipe's choice.
        alpha=1.0,  # GradNorm's exponent. A larger one favours the terms that have fallen least more strongly.
        limit=100.0,  # GradNorm ignores a gradient of the loss weights whose L1 norm exceeds this.
        threshold=dict(  # The threshold rule. Each key takes one value for all groups, or one for each group.
            limit=[0.1],  # The threshold rule raises a weight while its loss is above this, and lowers it while below.
            initial=[1.0],  # The initial loss weight under the threshold rule.
            low=[1.0],  # The value down to which the threshold rule lowers a weight.
            high=[1.0],  # The value up to which the threshold rule raises a weight.
            begin=[0],  # The epoch, counted from 0, in which the threshold rule switches a term on.
            end=[10**6],  # The epoch, counted from 0, from which the threshold rule switches a term off.
        ),
    )


def _loss_scale() -> dict:
    return dict(
        initial=65536.0,  # The initial loss scale in fp16.
        growth=2.0,  # The factor applied to the loss scale after `loss_scale.interval` steps without overflow.
        backoff=0.5,  # The factor applied to the loss scale after an overflow.
        interval=2000,  # The number of consecutive steps without overflow after which the loss scale grows.
        ceiling=0.0,  # The largest loss scale. 0 sets no limit.
        floor=0.0,  # Training stops with an error if the loss scale falls below this. 0 sets no limit.
        # How many times in a run an overflowing step is retried with a lower loss scale instead of being skipped. -1
        # sets no limit.
        replays=0,
        replays_per_step=8,  # The largest number of retries of one overflowing step.
    )


def _checkpoint() -> dict:
    return dict(
        every=1000,  # Save a checkpoint every this many steps and at the end. 0 switches the periodic saves off.
        epochs=0.0,  # The checkpoint interval in epochs. Unless 0, it overrides `checkpoint.every`.
        evaluations_from=0,  # From this step on, save after every evaluation. With 0, only the best ones are saved.
        keep=3,  # The number of most recent checkpoints to keep, in addition to the best ones.
        keep_best=1,  # The number of best-scoring checkpoints to keep.
        keep_every=0,  # Also save a checkpoint that is never deleted every this many steps. 0 disables this.
        mirror="",  # A folder or bucket to which the run is copied after each checkpoint, and from which it can resume.
    )


def _export() -> dict:
    return dict(
        tensors=["*"],  # Tensors (globs) that `--mode=export` writes. A partial export has no StableHLO programs.
        platforms=[],  # Platforms to export StableHLO for: cpu, cuda, rocm or tpu. Empty means this machine's.
        size=[480, 854],  # The input height and width of exported programs, in recipes that accept any image size.
        batch_size=1,  # The batch size of exported programs, in recipes whose programs take a batch.
    )


def _divergence() -> dict:
    return dict(
        patience=20,  # Roll back to a checkpoint after this many non-finite updates in a row. 0 never rolls back.
        rollbacks=3,  # The number of rollbacks after which a diverging run stops with a diagnosis.
    )


def _profile() -> dict:
    return dict(
        after=10,  # The step after which the profiler starts.
        steps=0,  # The number of steps to capture in a profiler trace. 0 disables profiling.
    )


def _data() -> dict:
    return dict(
        root="",  # The path of your data set. If it is empty, the shipped recipes generate synthetic data.
        # A digest of the files in `data.root`, which the run records so that it refuses to resume on other data. Set it
        # only to accept a change of the data.
        fingerprint="",
        # Digests of a few training files, which the run records to recognise its data elsewhere. Do not set it.
        file_samples="",
        held_out_seen=False,  # Whether the weights may have been trained on the held-out split. The run records this.
        trained_on=True,  # Whether the weights were trained on `data.root`. Each command works this out by itself.
        # The rule that holds out validation data: 2 decides by each item's name, and 1 reproduces release 0.1's splits.
        split_version=2,
        split="val",  # The split that is evaluated, predicted and scored.
        more_splits=[],  # Further splits to evaluate. Their scores are logged as SPLIT/METRIC.
        drop_last=False,  # Whether to drop an epoch's last partial batch instead of filling it from the following one.
        threads=2,  # The number of data-loading threads.
        # The number of data-loading processes. 0 loads in threads instead. With -1, the command line chooses from the
        # cores on a GPU or TPU host, and everything else takes threads.
        workers=-1,
        # The largest fraction of examples that may be unreadable, and replaced by others, before training stops.
        max_unreadable=0.05,
    )
