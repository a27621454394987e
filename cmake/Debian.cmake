# Run by cpack on the staged files, to make them fit Debian.
set(usr ${CPACK_TEMPORARY_DIRECTORY}/usr)

# Debian's libfabric looks for providers in its own architecture's folder only.
if(EXISTS ${usr}/lib/libfabric/libviaduct-fi.so)
    file(MAKE_DIRECTORY ${usr}/lib/${CPACK_VIADUCT_MULTIARCH}/libfabric)
    file(CREATE_LINK ../../libfabric/libviaduct-fi.so ${usr}/lib/${CPACK_VIADUCT_MULTIARCH}/libfabric/libviaduct-fi.so
         SYMBOLIC)
endif()

execute_process(COMMAND gzip -9nr ${usr}/share/man COMMAND_ERROR_IS_FATAL ANY)

# Under /usr a program needs no run path.
file(GLOB pc_files ${usr}/lib/pkgconfig/*.pc)
execute_process(COMMAND sed -i "s/ -Wl,-rpath,[^ ]*//" ${pc_files} COMMAND_ERROR_IS_FATAL ANY)
