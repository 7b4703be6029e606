"""What a terminal shows while the daemon opens a dataset."""

from loader_helpers import finish, python, script
from slow_open import SlowOpen


def test_a_slow_open_shows_the_daemons_stage(tmp_path):
    with SlowOpen(tmp_path) as slow:
        text = f"print([int(field[0]) for field in next(iter(loaderd.Loader(**{slow.spec!r})))])"
        with python(*script(text), stderr=slow.terminal) as process:
            slow.watch()
            assert finish(process) == "[7, 7]\n"
