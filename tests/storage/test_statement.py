import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine

from runtime.storage.sql.statement import Statement

pairs = Table("pairs", MetaData(), Column("a", Integer), Column("b", Integer))


@pytest.mark.parametrize("row", [{"a": 1}, {"a": 1, "b": 2, "c": 3}])
def test_a_row_of_the_wrong_width_is_refused_and_not_cut(row):
    engine = create_engine("sqlite://")
    with engine.connect() as connection:
        pairs.create(connection)
        with pytest.raises(ValueError, match="needs 2 values"):
            Statement.insert(pairs).run(connection, [{"a": 1, "b": 2}, row])
    engine.dispose()
