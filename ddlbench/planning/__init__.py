"""The released paths of the types that plug-ins use to arrange their ranks."""
