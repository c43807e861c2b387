"""For the programs that tests start. Collecting garbage is a quarter of their time to import."""

import gc

gc.set_threshold(200_000)
