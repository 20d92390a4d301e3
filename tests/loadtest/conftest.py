from tests.site.conftest import admin, log, new_record, sign_in, tenant  # noqa: F401
