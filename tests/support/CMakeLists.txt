add_cmocka_test(support SOURCES self/test_support.c)
