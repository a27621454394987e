file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(test_conformance ${sources})
target_link_libraries(test_conformance PRIVATE test_support viaduct)

foreach(config shm-alloc shm-malloc shm-denied shm-half-denied shm-isolated tcp4-crc tcp4-plain tcp6-crc)
    add_test(NAME conformance_${config} COMMAND test_conformance ${config}/ ^/threads/ ^/huge/)
    set_tests_properties(conformance_${config} PROPERTIES TIMEOUT 300)
endforeach()

add_test(NAME conformance_threads COMMAND test_conformance /threads/)
set_tests_properties(conformance_threads PROPERTIES TIMEOUT 300 LABELS threads)

add_test(NAME conformance_huge COMMAND test_conformance /huge/)
set_tests_properties(conformance_huge PROPERTIES TIMEOUT 600)
