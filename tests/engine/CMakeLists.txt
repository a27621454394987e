add_cmocka_test(engine_base INTERNAL SOURCES test_base.c)
add_cmocka_test(engine_wire INTERNAL SOURCES test_wire.c)
add_cmocka_test(engine_transcripts INTERNAL SOURCES test_transcripts.c script_link.c)
add_cmocka_test(engine_shm_peer SOURCES test_shm_peer.c)
