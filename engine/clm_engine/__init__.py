"""The inference engine. Start from `clm_engine.engine.Engine`."""
