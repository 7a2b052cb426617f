"""The settings that every recipe has."""

from ml_collections import ConfigDict

# Two ways to say one thing. In a config the second wins unless it is 0, and an override of the first resets it.
IN_EPOCHS = {
    "steps": "epochs",
    "eval_every": "eval_epochs",
    "checkpoint.every": "checkpoint.epochs",
    "plateau.every": "plateau.epochs",
}
ALTERNATIVES = IN_EPOCHS | {"ema.ratio": "ema.decay"}


def base_config() -> ConfigDict:
    """The keys that the engine reads. A recipe's config starts from these and adds its own."""
    return ConfigDict(
        dict(
            task="",  # `module:function` or `file.py:function`, which takes the config and returns a Task.
            extend=[],  # Such functions from the task and the config to a changed task.
            follows="",  # The `--config` of the stage whose weights this one is meant to start from.
            leave_out=[],  # Patterns of the tensors, such as `fc.*`, that a new run does not take from `--weights`.
            seed=0,
            steps=1000,
            epochs=0.0,
            steps_per_epoch=0.0,  # 0: one pass over the training data.
            stop_at=0,  # End at this step without rescaling any schedule; 0 runs all steps.
            batch_size=8,  # Over all devices and micro-batches.
            accumulate=1,
            precision="auto",
            parallel="shard_map",
            log_every=20,
            eval_every=0,  # 0: only at the end; -1: never.
            eval_epochs=0.0,
            eval_changes=[0, 0],  # Pairs of a step and the period after it, unless that is 0.
            picture_every=0,  # Like `eval_every`.
            picture_keep=0,  # Of each kind, keep only so many of the latest, and none in TensorBoard; 0: all.
            history=False,  # Whether the pictures include the curves so far.
            debug_every=0,  # Write the statistics of the batch, the gradients and BatchNorm; 0: never.
            optimizer=dict(
                name="adamw",
                lr=1e-3,
                weight_decay=0.0,
                decay_vectors=False,  # Whether biases and norm scales decay too.
                clip=0.0,  # Largest global gradient norm; 0: no clipping.
                clip_only=[],  # Patterns of the parameters that are clipped; empty: all.
                remap="",  # `file.py:function` from the gradient's norm to the norm that it should have.
                betas=[0.9, 0.999],
                epsilon=1e-8,
                momentum=0.9,
                dampening=0.0,
                nesterov=True,
                frozen=[],  # Patterns of parameter names.
                groups=dict(),  # Name -> dict(match=[patterns], lr_scale=..., weight_decay=...).
                summed=False,  # Add the micro-batches' gradients up, rather than average them.
                loss_multiplier=1.0,
                penalty=0.0,  # Weight of the gradient's norm in the loss.
                sam=0.0,  # The radius of sharpness-aware minimisation, usually 0.05.
                sam_running_statistics=False,  # Whether BatchNorm uses them in SAM's second pass.
                lookahead=0,  # Updates between two synchronisations, usually 5.
                lookahead_alpha=0.5,
                lookahead_late=False,  # The slow weights start after the first update, as in torch_optimizer.
            ),
            schedule=dict(
                name="cosine",
                warmup_ratio=0.05,
                warmup_start=-1.0,  # As a share of the rate; negative: from `min_lr`.
                warmup_power=1.0,
                rest_ratio=0.0,  # The share of the run, at its end, after the decay is over.
                min_lr=0.0,
                restarts=1,
                per_epoch=False,  # Decay once an epoch, and count `every` and `milestones` in epochs.
                power=0.9,  # Of `poly`.
                gamma=0.1,  # `step` multiplies by it `every` so often, and `multistep` at each of the `milestones`.
                every=30,
                milestones=[100, 150],
                onecycle=dict(peak=0.3, shape="cosine", start_divisor=25.0, end_divisor=1e4, momentum=[0.85, 0.95]),
            ),
            plateau=dict(
                metric="",  # As in metrics.jsonl, such as train/loss or eval/accuracy; empty: off.
                mode="auto",  # Whether the metric should reach a `min` or a `max`.
                factor=0.1,
                patience=10,
                threshold=1e-4,
                relative=True,
                cooldown=0,
                min_lr=0.0,
                every=100,  # Steps that make one value of a train/ metric.
                epochs=0.0,
            ),
            early_stop=dict(
                patience=0,  # In evaluations; 0: off.
                grace=0,  # The first so many evaluations use none of it.
                metric="",
                mode="auto",
                min_delta=0.0,
                cumulative=True,  # Whether small gains add up, or each one raises the best.
                in_steps=False,  # Whether `patience` counts steps.
            ),
            ema=dict(
                ratio=0.0,  # The average's horizon as a share of `steps`; without it or `decay`, none is kept.
                decay=0.0,
                rule="warmup",  # How the decay gets there: warmup, ramp, teacher or periodic.
                ramp=2000,
                periodic=dict(start=20_000, every=10, copy_every=1000, copy_until=25_000),
                match=["*"],  # Patterns such as params.encoder.*. Other variables are copied.
            ),
            weighting=dict(
                name="none",  # The recipe's own weights; or uniform, dwa, uncertainty, gradnorm or threshold.
                groups=[],  # Terms that share a weight, such as loss_obj+loss_cls. The recipe's others get their own.
                optimizer="adam",  # Or sgd. With `lr`, it learns the weights under uncertainty and gradnorm.
                lr=1.25e-4,
                temperature=2.0,  # Of dwa.
                positive=True,  # Under uncertainty, add ln(1 + variance), rather than ln(deviation).
                shared="",  # The parameter whose gradients gradnorm compares; empty: the recipe's choice.
                alpha=1.0,  # How strongly it favours slow terms.
                limit=100.0,  # It ignores a gradient of the weights whose L1 norm is larger.
                # Each is one value for all groups, or one for each. A weight counts from epoch `begin` to before `end`.
                threshold=dict(limit=[0.1], initial=[1.0], low=[1.0], high=[1.0], begin=[0], end=[10**6]),
            ),
            loss_scale=dict(
                initial=65536.0,
                growth=2.0,
                backoff=0.5,
                interval=2000,
                ceiling=0.0,
                floor=0.0,  # Training stops below it.
                replays=0,  # How often in a run an overflowing step is tried again with a lower scale; -1: always.
                replays_per_step=8,
            ),
            checkpoint=dict(
                every=1000,
                epochs=0.0,
                evaluations_from=0,  # Also save after each evaluation from this step on; 0: only after the best.
                keep=3,  # Of the latest, besides the best.
                keep_best=1,  # So many of the best evaluated steps are saved and kept.
                keep_every=0,  # Also save and keep for good the multiples of this step.
                export=["*"],  # Patterns of the tensors that `--mode=export` writes.
                mirror="",  # A folder or bucket that gets a copy of the run after each save.
            ),
            divergence=dict(patience=20, rollbacks=3),  # Skipped steps in a row before a rollback; 0: never.
            profile=dict(after=10, steps=0),  # Capture a profiler trace of so many steps.
            data=dict(
                root="",
                split="val",  # What is evaluated, predicted and scored.
                more_splits=[],  # Evaluated too, and reported under their names.
                drop_last=False,  # Leave out an epoch's last short batch, rather than fill it from the next epoch.
                threads=2,
                workers=0,  # Processes that load instead of the threads, for hosts with many cores.
                max_unreadable=0.05,  # The share of examples that may be replaced.
            ),
        )
    )
