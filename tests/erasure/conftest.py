from tests.site.conftest import admin, configure, log, new_record, sign_in, tenant  # noqa: F401
