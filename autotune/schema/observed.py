"""What `autotune run --observe` sees of one loader in one process, as plain data."""

from dataclasses import dataclass

from search_spaces.knobs import Settings


@dataclass
class Observed:
    """Sums over all passes. Durations are seconds."""

    dataset: str
    site: tuple[str, int] | None  # the file and line that build the loader
    settings: Settings
    rank: int
    node: str
    cores: float
    passes: int = 0
    batches: int = 0
    loop: float = 0.0  # waits, and the steps between them
    waited: float = 0.0
    first_waits: float = 0.0  # of those, until each pass's first batch
    wait_cpu: float = 0.0  # the time that the loop's thread computed during the other waits
    watched: float = 0.0  # the time for which the workers' use of the cores is known,
    worker_cpu: float = 0.0  # what they used in it,
    main_cpu: float = 0.0  # and what the training process did
    has_device: bool = False
    on_main_thread: bool = True

    @property
    def waiting(self) -> float:
        return self.waited / self.loop if self.loop else 0.0
