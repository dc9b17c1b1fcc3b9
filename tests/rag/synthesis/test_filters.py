"""Which replies can be read, and which of their questions are kept."""

import pytest

from adaptgrit.rag.synthesis.filters import Filters, Reason
from adaptgrit.rag.synthesis.writers import Draft, Reply, parse_reply, request_for

PASSAGE = "The Sprout pump moves 1,200 litres an hour. It rattles when the tank is dry, so refill the tank weekly."
BOTH = [Draft("Why?", "So."), Draft("How?", "Thus.")]


@pytest.mark.parametrize(
    "text",
    [
        "Question: Why?\nAnswer: So.\n\nQuestion: How?\nAnswer: Thus.",
        "Sure!\n1. **Question:** Why?\n   **Answer:** So.\n2. **Question**: How?\n   - **Answer**: Thus.\n\nMore?",
        "```\n**Question: Why?**\nAnswer: **So.**\n*Question: How?*\nAnswer: Thus.\n```",
        "<think>Question: No?\nAnswer: No.</think>Q1: Why?\r\nA1: So.\r\nQ2: How?\r\nA2: Thus.\nQ3: And?",
        '```json\n[{"Question": "Why?", "answer": "So."}, {"question": "How?", "answer": "Thus."}, {"question": "Wh',
    ],
)
def test_replies_are_read_as_models_write_them(text):
    assert parse_reply(Reply(text)) == BOTH


@pytest.mark.parametrize("answer", ["`host` and `port`", "__init__ does.", "*args and **kwargs", "**Never** do so."])
def test_code_and_emphasis_within_an_answer_keep_their_marks(answer):
    assert parse_reply(Reply(f"**Question:** What?\n**Answer:** {answer}")) == [Draft("What?", answer)]


def test_an_answer_may_be_a_list():
    assert parse_reply(Reply("Q: How?\nA: Thus:\n\n1. Hold.\n\n2. Go.\n\nMore?")) == [
        Draft("How?", "Thus: 1. Hold. 2. Go.")
    ]


def test_an_answer_that_was_cut_is_not_kept():
    assert parse_reply(Reply("Question: Why?\nAnswer: So.\nQuestion: How?\nAnswer: Th", is_cut=True)) == BOTH[:1]
    assert not parse_reply(Reply("<think>Question: Why?\nAnswer: So.\nQuestion: How?", is_cut=True))


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("Why is my Sprout pump noisy?", "Because the tank is dry.", None),
        ("What is the flow of a Sprout pump?", "1200 litres an hour", None),
        ("Is a Sprout tank refilled daily or weekly?", "Weekly", None),
        ("How do I load the paper into a Sprout pump?", "Refill the tank", None),
        ("Why is the pump of the Tern 40 kettle noisy?", "The tank is dry.", Reason.FROM_EXAMPLE),
        ("What does the passage say about the pump?", "It rattles", Reason.NOT_STANDING_ALONE),
        ("Which pump is mentioned?", "Sprout", Reason.NOT_STANDING_ALONE),
        ("It rattles when the tank is what?", "dry", Reason.COPIED),
        ("What is the flow of a Sprout pump?", "It moves 1,500 litres an hour", Reason.UNSUPPORTED),
        ("Why is my Sprout pump noisy?", "The bearings are worn", Reason.UNSUPPORTED),
        ("Why is my Sprout pump noisy?", "It rattles when the tank is not dry", Reason.UNSUPPORTED),
        ("Can a Sprout pump be noisy?", "Yes.", Reason.UNSUPPORTED),
        ("Which Sprout pump is noisy?", "The Sprout pump", Reason.GIVEN_AWAY),
    ],
)
def test_each_filter_takes_its_own_kind(question, answer, reason):
    assert Filters().reason_to_drop(Draft(question, answer), PASSAGE) == reason


def test_the_worked_example_passes_the_filters_once():
    _, asked, shown, _ = request_for("", 4)
    drafts, judge = parse_reply(Reply(shown["content"])), Filters()
    assert [judge.reason_to_drop(draft, asked["content"]) for draft in drafts * 2] == [None] * 4 + [Reason.REPEATED] * 4


@pytest.mark.parametrize(
    ("passage", "reply", "reason"),
    [
        ("渡轮每天早上七点从北码头出发。", "问题：渡轮什么时候开？\n答案：早上七点。", None),
        (
            "La navette part chaque matin du quai nord.",
            "Pregunta: D'où prendre la navette ?\nRespuesta: Du quai nord",
            None,
        ),
        ("เรือออกจากท่าทุกวันเวลาเจ็ดโมงเช้า", "คำถาม: เรือเริ่มวิ่งตอนกี่โมง\nคำตอบ: เจ็ดโมงเช้า", None),
        ("渡轮全程需要三小时，中途停靠一次。", "Q: 坐船要多久？\nA: 全程需要六小时。", Reason.UNSUPPORTED),
        (
            "Die Fähre ist im Winter für Autos geöffnet.",
            "Q: Darf ich fahren?\nA: Die Fähre ist im Winter nicht für Autos geöffnet.",
            Reason.UNSUPPORTED,
        ),
        (
            "Die Fähre ist im Winter nicht für Autos geöffnet.",
            "Q: Darf ich fahren?\nA: Die Fähre ist im Winter für Autos geöffnet.",
            Reason.UNSUPPORTED,
        ),
        (
            "Lautta on talvella auki kaikille autoille.",
            "Q: Saako sinne ajaa?\nA: Lautta on talvella harvoin auki kaikille autoille.",
            Reason.UNSUPPORTED,
        ),
        ("Tàu rời bến lúc bảy giờ.", "Câu hỏi: Khi nào có chuyến?\nTrả lời: Lúc bảy giờ.", None),
        ("渡轮每天早上七点从北码头出发。", "标题：渡轮\n问题一：渡轮什么时候开？\n答案一：早上七点。", None),
        ("この船は冬でも運航します。", "Q: いつ乗れますか？\nA: この船は冬でも運航しません。", Reason.UNSUPPORTED),
        ("The deck is not heated.", "Q: What is the deck like?\nA: Heated", Reason.UNSUPPORTED),
        (
            "Each fish gets a daily dose of 3 mg.",
            "Q: How much is given?\nA: Each fish gets a daily dose of 3 g.",
            Reason.UNSUPPORTED,
        ),
        ("Store the bait at -18 degrees.", "Q: How cold should bait be?\nA: 18 degrees", Reason.UNSUPPORTED),
    ],
)
def test_replies_are_read_and_judged_in_any_language(passage, reply, reason):
    (draft,) = parse_reply(Reply(reply))
    assert Filters().reason_to_drop(draft, passage) == reason


def test_questions_that_differ_in_a_sign_are_no_repeats():
    judge, drafts = (
        Filters(),
        [Draft(f"Why is a pump noisy at {n} degrees?", "The tank is dry") for n in (5, -5)],
    )
    assert [judge.reason_to_drop(draft, PASSAGE) for draft in drafts] == [None, None]
