# Without a card only one test runs. tests/interop/verbs-link.sh runs the rest on the lab's devices.
if(TARGET PkgConfig::VIADUCT_VERBS_DEPS)
    add_cmocka_test(verbs_link INTERNAL SOURCES test_link.c)
endif()
