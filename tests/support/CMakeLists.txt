add_cmocka_test(support_self SOURCES self/test_support.c)
