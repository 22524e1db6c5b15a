# What `cmake --install` installs beside the program, and the .deb and tarball that `cpack` makes.

include(GNUInstallDirs)
set(shared ${CMAKE_INSTALL_DATADIR}/deeppipe)
install(DIRECTORY examples DESTINATION ${shared})
install(DIRECTORY proto DESTINATION ${shared} FILES_MATCHING PATTERN *.proto)
file(GLOB slurm_scripts launch/*.sbatch)
install(PROGRAMS ${slurm_scripts} DESTINATION ${shared}/slurm)
install(FILES launch/mpi_env.sh DESTINATION ${shared})
install(PROGRAMS tools/to_ctranslate2.py tools/tokenize_text.py DESTINATION ${shared}/tools)
install(FILES tools/chat_tokens.py tools/text_files.py DESTINATION ${shared}/tools)
install(FILES launch/hostfile.example launch/train_job.sh DESTINATION ${shared}/slurm)
install(FILES launch/completion.bash RENAME deeppipe
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES LICENSE CHANGELOG.md CREDITS.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DOCDIR} OPTIONAL)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
# The installed program finds the tarball's libraries, and those from a cluster's modules or from
# conda. Unlike RUNPATH, the older RPATH also serves the libraries of those libraries.
set_target_properties(deeppipe PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/deeppipe"
                                          INSTALL_RPATH_USE_LINK_PATH ON)
target_link_options(deeppipe PRIVATE LINKER:--disable-new-dtags)

set(CPACK_GENERATOR TGZ)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_CONTACT "The deeppipe authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Pipeline-parallel trainer for 1,000-layer Transformers")
set(CPACK_PACKAGE_DESCRIPTION "Prepares text, and trains DeepNet models on it across MPI ranks.")
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_LIST_DIR}/bundle_libraries.cmake)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
include(CPack)
