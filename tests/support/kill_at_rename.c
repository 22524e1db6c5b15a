// Preloaded into a command, this kills it just before its N-th rename, where N is KILL_AT_RENAME.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

int rename(const char* from, const char* to) {
  static atomic_int renames;
  const char* fatal = getenv("KILL_AT_RENAME");
  if (fatal != NULL && ++renames == atoi(fatal)) raise(SIGKILL);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
