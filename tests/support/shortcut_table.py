"""Linear tasks with a code that gives each one away, and four new ones to predict."""

from experiments.datasets.planted import planted

MARKUP = "<script>$x_</script>"
TABLE = planted("linear", "code", tasks=64, seed=0).rename(columns={"code0": MARKUP})
TABLE["y"] = 5000 + 100 * TABLE.y
KNOWN, NEW = TABLE[:3000], TABLE[3000:]
SUPPORT, ANSWERS = (
    NEW[NEW.index % 50 < 10],
    NEW[NEW.index % 50 >= 10].sample(frac=1, random_state=0),
)
QUERY = ANSWERS.drop(columns="y")
