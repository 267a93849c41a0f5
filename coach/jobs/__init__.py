"""From settings or objects to a ready run. The commands, `coach.train`, the agent pipeline and the dry run share it."""
