import pytest

from clm_engine.mining.personal_data import personal_data_flags


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Write to ann.lee@example.com today", "email"),
        ("Call 415-555-0134.", "phone"),
        ("It is (415) 555 0134", "phone"),
        ("Ring +44 20 7946 0958", "phone"),
        ("您的手机号13800138000已绑定", "phone"),
        ("电话是１３８００１３８０００", "phone"),
        ("请拨010-12345678。", "phone"),
        ("身份证号11010519491231002X已登记", "id_number"),
        ("Your SSN is 078-05-1120", "id_number"),
        ("Card 4111 1111 1111 1111 was charged", "payment_card"),
        ("your Visa ending in 4242", "payment_card"),
        ("Pay to GB82 WEST 1234 5698 7654 32", "bank_account"),
        ("Signed in from 192.0.2.17", "ip_address"),
        ("We sent it to 12 Elm Street", "address"),
        ("地址是幸福路18号", "address"),
        ("Thank you, Maria.", "name"),
        ("王先生您好", "name"),
        ("Order #W1234567 has shipped", "identifier"),
    ],
)
def test_personal_data_is_flagged_by_kind(text, kind):
    assert personal_data_flags(text) == (kind,)


@pytest.mark.parametrize(
    "text",
    [
        "Your order {order_id} ships in 3 to 5 days for $1,299.00.",
        "We open at 10:30 on 2025-03-01.",
        "Hello, how can I help?",
        "Thank you, I will check.",
        "好的先生，门票是200元，评分4.5分。",
    ],
)
def test_ordinary_text_is_not(text):
    assert personal_data_flags(text) == ()
