pkg_check_modules(CORE_DEPS REQUIRED IMPORTED_TARGET libisal libsodium)

# The engine's objects. Tests of codecs and state machines link them directly; all else uses the shared library.
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS base/*.c link/*.c vi/*.c smbd/*.c)
list(FILTER engine_sources EXCLUDE REGEX /link/verbs/)
add_library(engine OBJECT ${engine_sources})
target_include_directories(engine PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(engine PUBLIC HASH_NONFATAL_OOM=1)
target_compile_options(engine PRIVATE -fno-semantic-interposition -fno-plt)
target_link_libraries(engine PUBLIC PkgConfig::CORE_DEPS Threads::Threads)

add_library(viaduct SHARED)
add_library(Viaduct::viaduct ALIAS viaduct)
target_link_libraries(viaduct PRIVATE engine)
target_include_directories(viaduct INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(viaduct PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

if(VIADUCT_VERBS)
    add_folders(link/verbs)
endif()
add_folders(cli vipl)
if(VIADUCT_FABRIC)
    add_folders(fabric)
endif()
