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
            seed=0,  # Decides the first weights, the order of the data and all augmentation.
            steps=1000,  # Attempts at an update.
            epochs=0.0,  # Unless 0, it replaces `steps`.
            steps_per_epoch=0.0,  # 0: one pass over the training data.
            stop_at=0,  # End at this step without rescaling any schedule; 0 runs all steps.
            batch_size=8,  # Over all devices and micro-batches.
            accumulate=1,  # Micro-batches in a step.
            precision="auto",  # fp32, bf16 or fp16; auto: the fastest that the device has.
            parallel="shard_map",  # Or pmap.
            log_every=20,  # Steps between two reports.
            eval_every=0,  # 0: only at the end; -1: never.
            eval_epochs=0.0,  # Unless 0, it replaces `eval_every`.
            eval_changes=[0, 0],  # Pairs of a step and the period after it, unless that is 0.
            picture_every=0,  # Like `eval_every`.
            picture_keep=0,  # Of each kind, keep only so many of the latest, and none in TensorBoard; 0: all.
            history=False,  # Whether the pictures include the curves so far.
            debug_every=0,  # Write the statistics of the batch, the gradients and BatchNorm; 0: never.
            optimizer=dict(
                name="adamw",  # adamw, adam, sgd or a rarer one.
                lr=1e-3,  # The schedule's peak.
                weight_decay=0.0,  # Decoupled under adamw, and added to the gradient under adam and sgd.
                decay_vectors=False,  # Whether biases and norm scales decay too.
                clip=0.0,  # Largest global gradient norm; 0: no clipping.
                clip_only=[],  # Patterns of the parameters that are clipped; empty: all.
                remap="",  # `file.py:function` from the gradient's norm to the norm that it should have.
                betas=[0.9, 0.999],  # Of Adam and its relatives,
                epsilon=1e-8,  # like this.
                momentum=0.9,  # Of sgd,
                dampening=0.0,  # like this
                nesterov=True,  # and this.
                frozen=[],  # Patterns of parameter names.
                groups=dict(),  # Name -> dict(match=[patterns], lr_scale=..., weight_decay=...).
                summed=False,  # Add the micro-batches' gradients up, rather than average them.
                loss_multiplier=1.0,  # Of the gradient. The reported loss stays as it is.
                penalty=0.0,  # Weight of the gradient's norm in the loss.
                sam=0.0,  # The radius of sharpness-aware minimisation, usually 0.05.
                sam_running_statistics=False,  # Whether BatchNorm uses them in SAM's second pass.
                lookahead=0,  # Updates between two synchronisations, usually 5.
                lookahead_alpha=0.5,  # How far the slow weights then move.
                lookahead_late=False,  # The slow weights start after the first update, as in torch_optimizer.
            ),
            schedule=dict(
                name="cosine",  # Such as constant, linear, cosine, poly, step, multistep or onecycle.
                warmup_ratio=0.05,  # As a share of the run.
                warmup_start=-1.0,  # As a share of the rate; negative: from `min_lr`.
                warmup_power=1.0,  # The rate rises with the time to this power.
                rest_ratio=0.0,  # The share of the run, at its end, after the decay is over.
                min_lr=0.0,  # Where the decay ends.
                restarts=1,  # How often the schedule runs.
                per_epoch=False,  # Decay once an epoch, and count `every` and `milestones` in epochs.
                power=0.9,  # Of `poly`.
                gamma=0.1,  # The factor that `step` applies
                every=30,  # so often,
                milestones=[100, 150],  # and `multistep` at each of these.
                # As in PyTorch's OneCycleLR.
                onecycle=dict(peak=0.3, shape="cosine", start_divisor=25.0, end_divisor=1e4, momentum=[0.85, 0.95]),
            ),
            plateau=dict(  # As in PyTorch's ReduceLROnPlateau.
                metric="",  # As in metrics.jsonl, such as train/loss or eval/accuracy; empty: off.
                mode="auto",  # Whether the metric should reach a `min` or a `max`.
                factor=0.1,  # On the rate,
                patience=10,  # after more than so many values without
                threshold=1e-4,  # a gain of this much,
                relative=True,  # as a share of the best.
                cooldown=0,  # Values that do not count after a cut.
                min_lr=0.0,  # No cut goes below it.
                every=100,  # Steps that make one value of a train/ metric.
                epochs=0.0,  # Unless 0, it replaces `every`.
            ),
            early_stop=dict(
                patience=0,  # In evaluations; 0: off.
                grace=0,  # The first so many evaluations use none of it.
                metric="",  # Empty: the one that decides the best checkpoint.
                mode="auto",  # As for `plateau`.
                min_delta=0.0,  # The least gain that counts.
                cumulative=True,  # Whether small gains add up, or each one raises the best.
                in_steps=False,  # Whether `patience` counts steps.
            ),
            ema=dict(
                ratio=0.0,  # The average's horizon as a share of `steps`; without it or `decay`, none is kept.
                decay=0.0,  # The final decay. Unless 0, it replaces `ratio`.
                rule="warmup",  # How the decay gets there: warmup, ramp, teacher or periodic.
                ramp=2000,  # That rule's time constant, in updates.
                periodic=dict(start=20_000, every=10, copy_every=1000, copy_until=25_000),  # As in Lightweight GAN.
                match=["*"],  # Patterns such as params.encoder.*. Other variables are copied.
            ),
            weighting=dict(
                name="none",  # The recipe's own weights; or uniform, dwa, uncertainty, gradnorm or threshold.
                groups=[],  # Terms that share a weight, such as loss_obj+loss_cls. The recipe's others get their own.
                optimizer="adam",  # Or sgd. It learns the weights under uncertainty and gradnorm,
                lr=1.25e-4,  # at this rate.
                temperature=2.0,  # Of dwa.
                positive=True,  # Under uncertainty, add ln(1 + variance), rather than ln(deviation).
                shared="",  # The parameter whose gradients gradnorm compares; empty: the recipe's choice.
                alpha=1.0,  # How strongly it favours slow terms.
                limit=100.0,  # It ignores a gradient of the weights whose L1 norm is larger.
                # Each is one value for all groups, or one for each. A weight counts from epoch `begin` to before `end`.
                threshold=dict(limit=[0.1], initial=[1.0], low=[1.0], high=[1.0], begin=[0], end=[10**6]),
            ),
            loss_scale=dict(  # Of fp16.
                initial=65536.0,  # The first scale.
                growth=2.0,  # Its factor after `interval` finite steps,
                backoff=0.5,  # and after an overflow.
                interval=2000,  # Finite steps in a row before it grows.
                ceiling=0.0,  # 0: none.
                floor=0.0,  # Training stops below it.
                replays=0,  # How often in a run an overflowing step is tried again with a lower scale; -1: always.
                replays_per_step=8,  # The most in one step.
            ),
            checkpoint=dict(
                every=1000,  # Steps between two saves.
                epochs=0.0,  # Unless 0, it replaces `every`.
                evaluations_from=0,  # Also save after each evaluation from this step on; 0: only after the best.
                keep=3,  # Of the latest, besides the best.
                keep_best=1,  # So many of the best evaluated steps are saved and kept.
                keep_every=0,  # Also save and keep for good the multiples of this step.
                mirror="",  # A folder or bucket that gets a copy of the run after each save.
            ),
            export=dict(
                tensors=["*"],  # Patterns of those that `--mode=export` writes.
                platforms=[],  # Of the StableHLO files: cpu, cuda, rocm or tpu; empty: this machine's.
                size=[480, 854],  # The height and width that they take, where a recipe takes any.
                batch_size=1,  # Likewise.
            ),
            divergence=dict(
                patience=20,  # Skipped steps in a row before a rollback; 0: never.
                rollbacks=3,  # Before the run gives up.
            ),
            profile=dict(after=10, steps=0),  # Capture a profiler trace of so many steps.
            data=dict(
                root="",  # Your data; empty: generated data.
                fingerprint="",  # A digest of the files in `root`, which a run records. A resume refuses other data.
                file_samples="",  # Digests of a few files in `root`, which a run records to know its data elsewhere.
                held_out_seen=False,  # Whether the weights may have seen the held-out part. A run records this.
                trained_on=True,  # Whether the weights were trained on `root`. Each command works this out.
                split_version=2,  # How data is held out: 2 by each item's name; 1 as release 0.1 did, for its runs.
                split="val",  # What is evaluated, predicted and scored.
                more_splits=[],  # Evaluated too, and reported under their names.
                drop_last=False,  # Leave out an epoch's last short batch, rather than fill it from the next epoch.
                threads=2,  # Of the loader.
                workers=0,  # Processes that load instead of the threads, for hosts with many cores.
                max_unreadable=0.05,  # The share of examples that may be replaced.
            ),
        )
    )
