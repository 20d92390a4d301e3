from clm_engine.protocol import Hold, Manifest, Whitelist
from clmsite.workers import manifest


def test_the_parts_of_several_apps_make_one_manifest():
    first, second = (Hold(id=name, model="m", tenant="t", tokens=(1,)) for name in "ab")
    parts = [
        Manifest(whitelists={"t": Whitelist(version=3)}, holds=(first,)),
        Manifest(holds=(second,), weights={"t": 2.0}),
    ]
    assert manifest.combine(parts) == Manifest(
        whitelists={"t": Whitelist(version=3)}, holds=(first, second), weights={"t": 2.0}
    )
