"""Post-training quantisation, and the checks of a model that is quantised."""
