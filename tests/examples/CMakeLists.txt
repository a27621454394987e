# A sanitized library cannot be linked the way that a user would, so then the build's own programs are run.
if(VIADUCT_SANITIZE)
    add_test(NAME examples COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR}/examples)
elseif(NOT CMAKE_CROSSCOMPILING)
    add_test(NAME examples COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh ${PROJECT_BINARY_DIR})
else()
    return()
endif()
set_tests_properties(examples PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)

# installed.sh compiles it itself. This gives the linter its flags.
add_library(examples_busy_link OBJECT busy_link.c)
target_link_libraries(examples_busy_link PRIVATE viaduct)
