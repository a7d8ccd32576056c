/* The library's messages name files by their paths, which are for the server's own user and not for clients.
 */
#pragma once

/* Cuts each path in a message down to its last name. Routes, and names such as org/repo, stay. */
void redact_paths(char *message);
