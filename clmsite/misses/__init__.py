"""Why a request computed what the cache could have held."""
