"""A small support log with three recurring phrases."""

SHIPPED = "has shipped and will reach you within three working days."
REFUND = "We are sorry about that, and the full refund is already on its way to you."
CONTACT = "For anything else, write to jane.doe@example.com at any time of day."

_WORDS = ["Amber", "Birch", "Cedar", "Dune", "Ember", "Fjord", "Grove", "Heath"]


def exchanges():
    for number, word in enumerate(_WORDS):
        replies = [f"Your order {48213 + 97 * number} {SHIPPED}"]
        replies += [f"{word}{'!?;:.'[number]} {REFUND}"] if number < 5 else [CONTACT]
        for turn, reply in enumerate(replies):
            yield {"session_id": f"{word}{turn}", "user": f"{word} {turn}", "bot": reply}
