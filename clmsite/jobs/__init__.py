"""Background work: schedules, a queue of runs, their progress and their errors."""
