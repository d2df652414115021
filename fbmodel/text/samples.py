"""What models are compared on when the user gives no texts. A change here changes every default figure."""

# A decoder goes on from the first few tokens of each.
OPENINGS = (
    "The history of the city begins",
    "Once upon a time there was",
    "Scientists have found that the",
    "Question: Why does the sky",
    "def parse_line(text):",
    "To make a good soup, first",
    "The government said on Monday",
    "In mathematics, a function is",
)

# Two queries for each group of documents, some of which answer them.
TOPICS = (
    (
        ("How long should bread dough rise?", "a restaurant to avoid"),
        (
            "Leave the dough in a warm place for about two hours, until it has doubled in size.",
            "The soup was cold, the waiter ignored us, and the bill was wrong. Never again!",
            "What a lovely little bakery. I would happily eat here every day.",
            "Yeast turns sugar into gas and alcohol, and works more slowly in the fridge.",
            "Wheat prices rose by 4.5% in March after a dry winter.",
            "Le pain était encore chaud quand nous sommes arrivés au marché.",
        ),
    ),
    (
        ("my laptop will not start", "sort a list in Python"),
        (
            "Hold the power button for ten seconds, unplug the charger, and then try again.",
            "names = sorted(users, key=lambda user: user.age, reverse=True)",
            "ugh, the update broke my wifi AGAIN and support still hasn't replied",
            "Merge sort splits its input in half, orders each half, and joins the results.",
            "The battery lasts all day and the screen is superb, though the keyboard is only average.",
            "Congratulations, you have won a free phone! Reply now to claim your prize.",
        ),
    ),
    (
        ("What causes the tides?", "treatment for a sore throat"),
        (
            "The Moon pulls harder on the near side of the Earth than on the far side, and the sea bulges.",
            "Rest, drink plenty of water, and see a doctor if the fever lasts more than three days.",
            "Antibiotics do nothing against viruses.",
            "Die Fähre fährt nur bei Flut, also müssen wir bis zum Abend warten.",
            "I was frightened when the waves came over the harbour wall, and I could not sleep that night.",
            "In a trial of 1,200 patients, those who took the drug recovered no sooner than the others, "
            "although they reported less pain in the first week and went back to work a little earlier.",
        ),
    ),
    (
        ("Who won the match?", "Can my landlord keep the deposit?"),
        (
            "The visitors scored twice in the last five minutes and took the cup with a 3-2 victory.",
            "The tenant shall be repaid within thirty days, less the cost of any damage beyond normal wear.",
            "Parliament voted on Tuesday to limit rent increases, despite protests from the opposition.",
            "A dull film about a football coach, with a plot that goes nowhere.",
            "Thanks so much, see you tomorrow!",
            "明日の試合は雨のため中止になりました。",
        ),
    ),
)
SENTENCES = tuple(text for topic in TOPICS for part in topic for text in part)
