# CPack runs this on the tree that it is about to pack, to put it as Debian wants it.

set(share ${CPACK_TEMPORARY_DIRECTORY}/usr/share)
file(RENAME ${share}/zsh/site-functions ${share}/zsh/vendor-completions)
file(RENAME ${share}/doc/sluice/LICENSE ${share}/doc/sluice/copyright)
execute_process(COMMAND gzip -9 --no-name ${share}/man/man1/sluice.1 COMMAND_ERROR_IS_FATAL ANY)
