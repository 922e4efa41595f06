"""The modules that import Flower. Flower reads these variables as it is imported, so they are set first."""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
