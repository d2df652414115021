"""The text that a model with a tokenizer is tried on. A change here changes its int4 files."""

import codecs
import importlib.util

from fbmodel.ir.model import Model

# Many kinds of writing, briefly. It shares nothing with the texts that quantizing is measured on.
_TEXT = """\
The harbour town grew slowly until 1874, when the railway reached it and the price of fish doubled \
within a year. Most of the old warehouses are now flats, although one of them houses a small museum.

"Are you coming or not?" Maria asked. He shook his head, pulled the blanket over his knees, and said \
that he'd rather wait for the rain to stop. She didn't believe a word of it.

Enzymes are proteins that speed up a chemical reaction without being used up by it. If the temperature \
rises above about 40 °C, they lose their shape, and the rate falls sharply.

Nous avons passé la journée au bord du lac. Morgen soll es wieder regnen. ¿Dónde está la estación? \
Спасибо за помощь. 今天天气很好、我们去公园吧。

Question: A train covers 180 km in 2.5 hours. What is its average speed?
Answer: Divide the distance by the time: 180 / 2.5 = 72, so it travels at 72 km/h.

def count_words(path: str) -> dict[str, int]:
    counts = {}
    with open(path) as file:
        for word in file.read().lower().split():
            counts[word] = counts.get(word, 0) + 1
    return counts

The central bank left interest rates unchanged on Thursday, but warned that inflation may return. Shares\
 fell by 3%, and unions called for talks.

Sure! Here are three ways to sleep better:

1. **Keep regular hours**, even at weekends.
2. Avoid coffee after noon.
3. Make your bedroom dark and cool.

Either party may end this agreement by written notice, provided that all fees which are due have been \
paid in full. Nothing in this section limits the rights of a consumer.

When a request arrives, the server first checks whether the key is in its cache. Otherwise it queries \
the database (see the next chapter), stores the result, and returns it as JSON: {"id": 17, "found": \
true}.

I tried this recipe last night and honestly, it's way too salty. My kids loved the sauce, though, so we \
will probably make it again.

Let x be a real number such that f(x) > 0. Since f is continuous, there exists an interval around x on \
which it is positive, which proves the theorem.
"""


def sample_ids(model: Model) -> list[int]:
    """Empty if it has no tokenizer that can be loaded."""
    if "tokenizer.json" not in model.assets or not importlib.util.find_spec("tokenizers"):
        return []
    from tokenizers import Tokenizer  # It is optional.

    try:
        tokenizer = Tokenizer.from_buffer(bytes(model.assets["tokenizer.json"]).removeprefix(codecs.BOM_UTF8))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return list(tokenizer.encode(_TEXT).ids)
    except Exception:  # The library raises a bare Exception.
        return []
