"""Keyword search in any script."""

import pytest

from adaptgrit.retrieval.bm25 import Bm25Index


@pytest.mark.parametrize(
    ("query", "found", "other"),
    [
        ("ตลาด", "วันนี้ไปตลาดน้ำ", "ดาวลอยตัวบนฟ้า"),
        ("मेल", "यह मेल आज आया", "यह माल आज आया"),
        ("F19", "Ｆ１９は故障です", "Ｆ２０は故障です"),
        ("مدرسة", "هَذِهِ مَدْرَسَةٌ", "هذا بيت"),
        ("שלום", "שָׁלוֹם לכם", "בוקר טוב"),
        ("학교", "학교에서 만나요", "집에서 만나요"),
        ("물", "물을 주세요", "밥을 주세요"),
        ("izmir", "İzmir limanı", "Mersin limanı"),
        ("ΠΕΙΡΑΙΑΣ", "Πειραιάς", "Πάτρα"),
        ("اسعار", "الأسعار هنا", "البيت هنا"),
        ("Tern", "Tern™ kettle", "Gull™ kettle"),
        ("猫", "我的猫很小", "我的狗很小"),
        ("12", "غرفة ١٢", "غرفة ١٣"),
    ],
)
def test_a_word_finds_the_passage_that_has_it_and_no_other(query, found, other):
    scores = Bm25Index.build([other, found]).scores(query)
    assert scores[0] == 0 < scores[1]
