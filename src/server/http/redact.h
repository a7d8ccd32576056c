/* Error messages name files by their paths, which clients must not learn. */
#pragma once

/* Cuts each path in a message down to its last name. Routes, and names such as org/repo, stay. */
void redact_paths(char *message);
