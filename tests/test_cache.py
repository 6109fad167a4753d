from eventlog.cache import Cache


def test_an_entry_that_grows_counts_at_its_new_size():
    cache = Cache(10_000)
    for size_bytes in (10, 1000, 400):
        cache.put("key", "value", size_bytes)
        assert cache.size_bytes == size_bytes


def test_the_first_value_for_a_key_stays():
    cache = Cache(1000)
    assert (cache.first("k", "a", 10), cache.first("k", "b", 10), cache.size_bytes) == ("a", "a", 10)
