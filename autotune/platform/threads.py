"""Only the main thread gets signals, and only it may put the global generators back."""

import threading


def on_the_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
