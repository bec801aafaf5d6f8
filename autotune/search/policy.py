"""Every threshold and budget by which settings are tried, confirmed and chosen."""

from dataclasses import dataclass

from autotune.schema.records import Effort


@dataclass(frozen=True)
class SearchPolicy:
    """Gains and ties are fractions of the speed."""

    # How long a trial runs. The search only has to rank; the report quotes confirmation runs.
    quick: Effort = Effort(min_seconds=0.3, max_seconds=0.9, precision=0.03)
    careful: Effort = Effort(min_seconds=0.5, max_seconds=1.0, precision=0.02, wanted_batches=32)
    # An uneven loop is watched for 32 batches, which covers most gradient accumulation.
    live: Effort = Effort(0.25, 1.5, 0.05, min_cycles=2, min_batches=8, min_batches_if_uneven=32)
    # With no workers, where each batch that is measured holds the training up.
    live_baseline: Effort = Effort(0.25, 1.5, 0.05, min_batches=4)

    # How the time budget is shared.
    closing_seconds: float = 1.5  # for ending the last trial and concluding
    confirm_share: float = 0.35  # kept from the search
    trial_share: float = 0.25  # of what is left, the most that one trial may take
    what_if_reserve: float = 3.0  # seconds that a trial for advice alone must leave

    # What is worth a trial.
    max_trials: int = 30  # that a sampler may ask for, and repeats in a row that end it
    worth_a_trial: float = 0.008  # the gain that an untried setting must promise
    impatience: float = 0.0009  # added to that, times the square of the trials so far
    max_noise_margin: float = 0.03  # and for noise, which would hide a smaller gain
    max_leap: int = 4  # times the workers or batch size that ran: the model is rough beyond
    first_leap: int = 16  # workers that may follow a trial with none
    hopeless_failures: int = 4  # before any trial has worked
    far_behind: float = 1.3  # times slower than the best: cut short, and given quick runs
    worth_mentioning: float = 0.05  # for a knob that the space keeps closed

    # Confirmation: rounds in which each contender runs once.
    max_passes: int = 3  # of confirming and searching on
    min_rounds: int = 3  # of a comparison: two give no useful interval
    max_rounds: int = 8
    extra_run_seconds: float = 12.0  # of confirmation, after which no round is added
    # Student's t for two rounds, three, and so on. At 98%, because a comparison is looked at after
    # every round: the interval at which it stops then holds about 95% of the time.
    student_t: tuple[float, ...] = (31.82, 6.96, 4.54, 3.75, 3.36, 3.14, 3.0)

    # The decision.
    tie: float = 0.03  # about what two runs of one setting differ by; fewer resources win it
    batch_tie: float = 0.05  # wider, since a larger batch also changes the optimisation
    tolerated_loss: float = 0.1  # that the interval may leave open, for fewer resources
    obvious_gain: float = 0.5  # more than slow spells explain: taken unconfirmed if time runs out
    batch_headroom: float = 1.125  # a batch this much larger must fit, where a larger one did not
    doubling_price: float = 0.01  # the gain that is worth twice the workers or threads,
    changed_knob_price: float = 0.004  # each change to what the user wrote,
    all_memory_price: float = 0.02  # and using the whole memory limit

    # During training, where each trial costs the user a restart of the workers.
    live_max_trials: int = 8  # of one tuning
    worth_a_switch: float = 0.04
    free_switch: float = 0.02  # of the time trained so far: a switch this cheap needs no gain
    confirm_cost: float = 0.02  # of the time trained, that confirmation rounds may lose,
    confirm_savings: float = 0.02  # plus this share of the time that tuning has saved
    live_preflight_seconds: float = 180.0  # scales the waits for a slow first read
    head_start: float = 0.25  # of an epoch, that a loop which waits for data may have unchecked
    checks_put_off: float = 30.0  # seconds, at most, while the call cache fills on busy cores
    short_epoch: float = 120.0  # seconds, that a disposable run spends on filling a cache
    worth_refilling: float = 0.35  # the wait at which a full call cache may give way to another
    first_workers: int = 6  # at most, until some have been timed
    first_workers_gain: float = 0.15  # that they must promise before they are tried
    lost_to_stream_checks: float = 2.0  # seconds, that they may be behind, and still be repeated
    brief_batches: int = 3  # an iterator that is dropped after so few gets no workers
    audit_seconds: float = 10.0  # at least, between comparisons of a batch with a fresh read,
    audit_cost: float = 0.004  # which may take this share of the time
    drift_seconds: float = 2.0  # a window in which a settled job's pace is compared
    drift_windows: int = 3  # in a row, so that a checkpoint or a validation pass is no drift
    drift_pace: float = 0.25  # the change in the logarithm of the speed that is a drift,
    drift_waiting: float = 0.15  # or in the share of time spent waiting
    idle_waiting: float = 0.1  # a job that waits less than this has nothing to gain


DEFAULT_POLICY = SearchPolicy()
