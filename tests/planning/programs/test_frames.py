import numpy as np
import pytest

from stoker.planning.programs.frames import _names
from tests.helpers import assert_parity
from tests.planning.programs.notebook import SIZE, assert_compiled, define

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::stoker.DataWarning")


def frames():
    rng = np.random.default_rng(0)
    columns = {"a": rng.random(SIZE).astype("f4"), "b": rng.integers(2**60, size=SIZE)}
    numbers = pd.DataFrame({**columns, "c": rng.integers(9, size=SIZE).astype("i2")})
    return {
        "numbers": numbers,
        "one dtype": numbers.astype("f8"),
        "one block": pd.DataFrame(rng.normal(0, 9, (SIZE, 3)), columns=[*"abc"], copy=False),
        "reversed": numbers[::-1],
        "interleaved": numbers.assign(b=numbers.a, d=numbers.c, e=numbers.a)[[*"aedbc"]],
        "not finite": numbers.assign(c=[-0.5, 2.0**60, 3.9, np.nan, -7.9, np.inf] * (SIZE // 6)),
        "text": numbers.assign(d=[f"n{k}" for k in range(SIZE)]),
        "flags": numbers.assign(d=numbers.c > 3),
        "shuffled": numbers.sample(frac=1, random_state=0),
        "repeated labels": numbers.set_axis([k // 2 * 2 for k in range(SIZE)]),
        "missing": numbers.assign(c=pd.array([1, None] * (SIZE // 2), "Int64")),
        "categories": numbers.assign(c=numbers.c.astype("category")),
        "dates": numbers.assign(d=pd.Timestamp(0)),
    }


BODIES = [
    "row = self.df.iloc[i]\nreturn torch.tensor(row.values[:-1], dtype=torch.float32), int(row['c'])",
    "row = self.df.iloc[i]\nreturn row.a, row['b'], row.iloc[2]",
    "return self.df.iloc[i][['a', 'c']].values.astype('float32'), self.df.iloc[i][:2].to_numpy()",
    "return self.df.iloc[i, 1:3].values, self.df.iloc[i, [0, 2]].to_numpy(dtype=np.float32)",
    "return self.df.loc[i, ['b', 'c']].values, self.df.loc[i]['c']",
    "return self.df.iloc[i, 0], self.df.loc[i, 'c'], self.df.iloc[i - 9, -1]",
    "return self.df['a'][i], self.df['b'].iloc[i], self.df['c'].values[i], self.df['c'].loc[i]",
    "return self.df.values[i]",
    "row = self.df.iloc[i]\nreturn row.drop('c').values, row.drop(labels=['a', 'c']).to_numpy()",
    "return self.df.drop(columns=['a']).iloc[i].values, self.df.drop('b', axis=1).loc[i, 'c']",
]
ODD_BODIES = [
    "return self.df.iloc[i].name",
    "return self.df.iloc[i].drop('absent').values",
    "return self.df.iloc[i].drop(columns='a').values",
    "return self.df.drop('a').iloc[i].values",
    "return self.df.drop(3, axis=0).iloc[i].values",
]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("body", BODIES)
def test_usual_reads_are_compiled(body, workers):
    for name in ("numbers", "shuffled", "one block"):
        assert_compiled(define(body, df=frames()[name]), workers, shuffle=True)


def test_a_column_of_text_beside_numbers():
    body = "row = self.df.iloc[i]\nreturn row['d'], row['b'], self.df.loc[i, 'd']"
    assert_compiled(define(body, df=frames()["text"]))


@pytest.mark.parametrize("name", frames())
def test_every_read_of_every_frame_equals_torch(name):
    for body in [*BODIES, *ODD_BODIES]:
        arguments = dict(dataset=define(body, df=frames()[name]), batch_size=12)
        assert_parity(arguments.copy, stops=[None])


def test_the_named_tuples_of_itertuples():
    body = "row = self.rows[i]\nreturn torch.tensor([row.b, row.c]), row.a, row.d, row.Index"
    assert_compiled(define(body, rows=list(frames()["text"].itertuples())))


def test_a_frame_changed_between_batches():
    def between(loader, epoch, step):
        loader.dataset.df["c"] += 1

    assert_parity(
        lambda: dict(dataset=define(BODIES[0], df=frames()["numbers"]), batch_size=8),
        between=between,
    )


def test_names_in_arrow_are_read_once_until_the_columns_are_renamed():
    pytest.importorskip("pyarrow")

    def names(letters):
        return pd.Index(list(letters), dtype="string[pyarrow]")

    def arguments():
        table = pd.DataFrame(np.arange(2 * SIZE).reshape(-1, 2), columns=names("ab"))
        assert _names(table) is _names(table)
        return dict(dataset=define("return self.df.iloc[i]['a']", df=table), batch_size=12)

    def rename(loader, epoch, step):
        if step == 1:
            loader.dataset.df.columns = names("ba")

    assert_parity(arguments, [None], rename, compiled=True)
