"""The definitions that the fused kernels are tested against. An edited one runs in torch.

Renew a checksum only once the kernels do what the file now says. A test prints the new values.
"""

CHECKSUMS = {
    "accel/pytorch/network.py": 0x526942CC,
    "agents/a2c.py": 0xC4042A05,
    "agents/apex.py": 0xAC846F5D,
    "agents/common/distributions.py": 0xB5810204,
    "agents/common/neural.py": 0x4FFCD4BC,
    "agents/common/off_policy.py": 0x2CE17795,
    "agents/common/on_policy.py": 0xE9B11AF2,
    "agents/common/returns.py": 0xCDF6BCD0,
    "agents/ddpg.py": 0x96D85B88,
    "agents/dqn.py": 0x717F0883,
    "agents/impala.py": 0x1529DC99,
    "agents/networks/modules.py": 0x07004C18,
    "agents/ppo.py": 0x632996B7,
    "agents/reinforce.py": 0x29FCD0A4,
    "agents/sac.py": 0x24F708F5,
    "agents/td3.py": 0x525BC7B2,
}
