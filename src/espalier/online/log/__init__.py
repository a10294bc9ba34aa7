"""The log of decisions and feedback, from which a learner's weights follow."""
