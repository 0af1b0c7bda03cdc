def plan(*a): return None
def solve_by_gram(*a): return None
