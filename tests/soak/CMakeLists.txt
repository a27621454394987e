add_executable(soak soak.c)
target_link_libraries(soak PRIVATE test_support viaduct)
add_test(NAME soak COMMAND soak --seconds 3 --seed 1)
set_tests_properties(soak PROPERTIES TIMEOUT 120)
