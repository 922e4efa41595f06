"""Lines a silo's data up with the task."""

from ..experiment.encoding import as_the_task_reads_it

__all__ = ["as_the_task_reads_it"]
