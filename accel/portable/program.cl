// Runs tasks that do not depend on each other. Each takes the next of the work-items.
// A task is its number of work-items, its length in words, its case, and then what that case reads.
// `own` starts with a word to set if an index is out of range, and `bound` has the host's arrays.
KERNEL run(int count, int first_word, int update, GLOBAL char *own, GLOBAL char *bound) {
  int item = INDEX;
  if (item >= count) return;
  GLOBAL const i64 *task = (GLOBAL const i64 *)own + first_word;
  for (; item >= task[0]; task += task[1]) item -= (int)task[0];
  switch ((int)task[2]) {
CASES
  }
}
