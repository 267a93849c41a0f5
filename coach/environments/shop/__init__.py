"""WebShop (arXiv 2207.01206): find a product that fits an instruction, choose its options, and buy it."""

from coach.environments.shop.environment import ShopEnvironment, write_shop

__all__ = ["ShopEnvironment", "write_shop"]
