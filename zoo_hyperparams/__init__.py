"""Default hyperparameters for the Zoo. Installed as sb3_crpn.zoo.hyperparams."""
