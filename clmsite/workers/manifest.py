from clm_engine.protocol import Manifest
from clmsite.workers import registry


def publish(manifest: Manifest) -> None:
    """Replace the workers' manifest, from any thread. Outside a running server there is no one
    to tell, so whoever owns the data also publishes it from a periodic job."""
    if dispatcher := registry.current():
        dispatcher.publish(manifest)
